format_version: 1
reference:
  model: mf
  dimension: 64
  optimiser: sgd
  learning_rate: 0.08
  regularisation: 0.02
  epochs: 64
  averaged: false
  seed: 0
rules:
- id: '1'
  label: Low
  when: rating <= 2
  weight: 0.5
  found:
    share: 0.496552
  children:
  - id: '1.1'
    when: loss_mean > p80
    weight: 0.0
    found:
      share: 0.066667
      percentiles:
        loss_mean p80: 0.48420669708866626

format_version: 3
horizon: 7d
repeats: true
value: price
candidates: item_idle_days <= 21
columns:
  user: user_id
  item: item_id
  time: timestamp
reference:
  model: mf
  dimension: 64
  optimiser: sgd
  learning_rate: 0.08
  regularisation: 0.012
  epochs: 64
  averaged: false
  seed: 0
rules:
- id: '1'
  by: age_days
  half_life: 14
  floor: 0.1
  found:
    share: 1.0
    mean_factor: 0.446734
- id: '2'
  when: item_idle_days > 3
  weight: 0.5
  found:
    share: 0.752669
    mean_factor: 0.623665
- id: '3'
  by: item_recent_share(7)
  curve: [[0, 0.5], [0.5, 1]]
  found:
    share: 1.0
    mean_factor: 0.69484

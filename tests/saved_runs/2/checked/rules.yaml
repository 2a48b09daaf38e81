format_version: 2
target: rating >= 4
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
  label: Ratings of 2 or less count a tenth
  when: rating <= 2
  weight: 0.1
  found:
    share: 0.5
    mean_factor: 0.55
- id: '2'
  kind: stale
  label: A rating counts half after 8 days
  by: age_days
  curve: [[0, 1], [8, 0.5]]
  found:
    share: 1.0
    mean_factor: 0.72877
- id: '3'
  kind: balance
  label: Top ratings count double
  when: rating / 5 >= 1
  weight: 2.0
  found:
    share: 0.256349
    mean_factor: 1.256349

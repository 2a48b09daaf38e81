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
  kind: balance
  label: 'Interactions for popular items count less: 45% at 2 users, and 0.06% at 15 or more'
  by: item_pairs
  curve: [[1, 1], [2, 0.45], [3, 0.45], [10, 0.004], [15, 0.0006]]
  why: 'These interactions are not noise: the rule only sets how much say popular items have in training.'
  found:
    share: 1.0
    mean_factor: 0.209746
- id: '2'
  kind: balance
  label: Interactions with price of 1 count 2.5%
  when: price <= 1
  weight: 0.025
  why: 'These interactions are not noise: the rule only sets how much say they have in training.'
  found:
    share: 0.893238
    mean_factor: 0.129093

format_version: 3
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
drop:
- id: duplicate
  issue: duplicate
  label: the same event was logged twice
  when: is_duplicate()
  found:
    share: 0.012797
rules:
- id: '1'
  label: Ratings count 5% if rating is under 4
  when: rating < 4
  weight: 0.05
  why: These ratings may say less than others about what a user likes.
  found:
    share: 0.5
    mean_factor: 0.525

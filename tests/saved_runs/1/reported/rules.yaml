format_version: 1
target: rating >= 4
columns:
  user: user_id
  item: item_id
  time: timestamp
reference:
  model: mf
  dimension: 64
  optimiser: sgd
  learning_rate: 0.02
  regularisation: 0.002
  epochs: 256
  averaged: false
  seed: 0
rules:
- id: '1'
  label: Low rating
  when: rating < 4
  weight: 0.25
  why: Pairs where rating is below 4 teach the model less than others, or mislead it.
  found:
    share: 0.502959

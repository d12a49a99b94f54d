recipe: default.v1
assistant_id: second-release
language: en
pipeline:
- name: WhitespaceTokenizer
- name: RegexFeaturizer
- name: LexicalSyntacticFeaturizer
  features: [[BOS], [title], [EOS]]
- name: CountVectorsFeaturizer
- name: DIETClassifier
  epochs: 200
  batch_size: 4
  random_seed: 7
  learning_rate: 0.01
  constrain_similarities: true
  number_of_transformer_layers: 1
  transformer_size: 8
  embedding_dimension: 4
  dense_dimension: {text: 8, label: 4}
  concat_dimension: {text: 8, label: 4}
policies:
- name: TEDPolicy
  epochs: 40
  batch_size: 16
  max_history: 3
  random_seed: 7
  learning_rate: 0.01
  constrain_similarities: true
  encoding_dimension: 8
  embedding_dimension: 4
  transformer_size: {text: 8, action_text: 8, label_action_text: 8, dialogue: 8}
  dense_dimension: {intent: 4, action_name: 4, label_action_name: 4, entities: 4, slots: 4}

version: "3.1"
stories:
- story: greets
  steps:
  - intent: greet
  - action: utter_greet
- story: names no city
  steps:
  - or: [{intent: travel}, {intent: deny}]
  - action: utter_where
  - checkpoint: asked
- story: names one
  steps:
  - checkpoint: asked
  - intent: travel
    entities: [{city: Lyon}]
  - action: utter_booked

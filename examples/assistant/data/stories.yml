version: "3.1"
stories:
  - story: books a ticket
    steps:
      - intent: greet
      - action: utter_greet
      - intent: book_ticket
      - action: utter_confirm
      - intent: affirm
      - action: utter_booked
      - intent: goodbye
      - action: utter_goodbye
  - story: thinks again
    steps:
      - intent: book_ticket
      - action: utter_confirm
      - intent: deny
      - action: utter_cancelled
  - story: asks first
    steps:
      - intent: greet
      - action: utter_greet
      - intent: faq
      - action: utter_faq
      - intent: book_ticket
      - action: utter_confirm
      - intent: affirm
      - action: utter_booked
      - intent: goodbye
      - action: utter_goodbye
rules:
  - rule: answers a question at any time
    steps:
      - intent: faq
      - action: utter_faq

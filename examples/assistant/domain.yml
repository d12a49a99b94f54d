version: "3.1"
intents: [greet, goodbye, affirm, deny, book_ticket, faq]
entities:
  - city:
      roles: [origin, destination]
slots:
  destination:
    type: text
    influence_conversation: false
    initial_value: your destination
    mappings:
      - type: from_entity
        entity: city
        role: destination
responses:
  utter_greet:
    - text: Hello. Where would you like to go?
  utter_goodbye:
    - text: Have a good trip.
  utter_confirm:
    - text: One ticket to {destination}. Shall I book it?
  utter_booked:
    - text: It is booked.
  utter_cancelled:
    - text: Nothing was booked.
  utter_faq/bikes:
    - text: Bikes travel free in the last carriage.
  utter_faq/refunds:
    - text: Tickets are refunded until the day before the trip.
  utter_faq/food:
    - text: Every train has a cafe.

version: "3.1"
nlu:
  - intent: greet
    examples: |
      - hello
      - hi
      - hey there
      - good morning
      - good evening
      - hello, anyone there?
  - intent: goodbye
    examples: |
      - bye
      - goodbye
      - see you later
      - thanks, that is all
      - bye for now
      - I have to go, goodbye
  - intent: affirm
    examples: |
      - yes
      - yes please
      - sure
      - go ahead
      - that is right
      - ok, do it
  - intent: deny
    examples: |
      - no
      - no thanks
      - never mind
      - not now
      - do not book it
      - no, I changed my mind
  - intent: book_ticket
    examples: |
      - a ticket to [Lyon]{"entity": "city", "role": "destination"}
      - book a train to [Vienna]{"entity": "city", "role": "destination"} please
      - I need to get to [Den Haag]{"entity": "city", "role": "destination"} tomorrow
      - take me to [Milan]{"entity": "city", "role": "destination"}
      - from [Paris]{"entity": "city", "role": "origin"} to [Milan]{"entity": "city", "role": "destination"}
      - one seat from [Vienna]{"entity": "city", "role": "origin"} to [Prague]{"entity": "city", "role": "destination"}
      - I want to travel to [Paris]{"entity": "city", "role": "destination"} from [Lyon]{"entity": "city", "role": "origin"}
      - book a ticket from [Prague]{"entity": "city", "role": "origin"} to [Berlin]{"entity": "city", "role": "destination"}
      - is there a train from [Milan]{"entity": "city", "role": "origin"} to [La Spezia]{"entity": "city", "role": "destination"} that I can book
      - a ticket from [Berlin]{"entity": "city", "role": "origin"} to [Vienna]{"entity": "city", "role": "destination"}
  - intent: faq/bikes
    examples: |
      - can I bring my bike
      - are bicycles allowed on board
      - where do I put my bike
      - does a bicycle cost extra
  - intent: faq/refunds
    examples: |
      - can I get my money back
      - how do refunds work
      - what if I cancel my trip
      - is the fare refundable
  - intent: faq/food
    examples: |
      - is there food on board
      - can I buy a coffee
      - where can I eat
      - do you serve lunch

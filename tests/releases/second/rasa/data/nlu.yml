version: "3.1"
nlu:
- intent: greet
  examples: |
    - hello
    - good morning
    - hello there
    - hi
- intent: travel
  examples: |
    - a ticket to [Lyon](city)
    - to [Graz](city) please
    - one seat to [Porto](city)
    - a train to [Lyon](city)
- lookup: city
  examples: |
    - Lyon
    - Porto

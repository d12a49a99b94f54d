version: "3.1"
intents: [greet, travel, deny]
entities: [city]
slots:
  city: {type: text, mappings: [{type: from_entity, entity: city}]}
responses:
  utter_greet: [{text: Hello.}]
  utter_where: [{text: "Where to?"}]
  utter_booked: [{text: It is booked.}]

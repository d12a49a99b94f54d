"""The engines, which run the models of `models/`: `native` on a CPU, the others on any device."""

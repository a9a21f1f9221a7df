"""The parts that models are made of, on one rank of any layout."""

"""OpenAI's protocol: a parser of bodies, a renderer of events and an error shape."""

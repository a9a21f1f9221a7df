"""OpenAI's protocol: its bodies and its replies."""

"""Text in and out: templates, tokens and streamed replies."""

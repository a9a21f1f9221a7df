"""How each family sees an image, through transformers' own image processor and vision tower."""

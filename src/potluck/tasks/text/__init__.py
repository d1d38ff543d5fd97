"""Tasks on Hugging Face models. Their libraries load only when a model is used."""

"""The autoencoder trainer and its parts."""

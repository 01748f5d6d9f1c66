"""Looking for latents and sites on discovery items."""

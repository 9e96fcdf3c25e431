"""`sweep`: tries settings, stops the poor trials early, and names the best."""

"""What a call costs, from the user's own prices or else the genai-prices table."""

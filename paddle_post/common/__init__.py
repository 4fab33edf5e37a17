"""What every layer uses: errors, logging, files and model folders. Never imports Paddle."""

"""What a finished round shows: its report, its traffic and its transcript."""

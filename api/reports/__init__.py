"""What a plan says of itself: its report, explanations and differences."""

"""Pictures of plans and machines."""

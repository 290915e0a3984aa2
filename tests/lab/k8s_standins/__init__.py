"""Stand-ins for the controllers, webhooks and drivers that the lab cannot install."""

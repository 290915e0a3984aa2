"""Every message between the client, the agents and a scheduler, each typed once."""

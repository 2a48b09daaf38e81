"""The paper's agent: profile, memory, planning and actions."""

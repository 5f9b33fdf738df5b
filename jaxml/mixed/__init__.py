"""Random effects. No generic package imports this one."""

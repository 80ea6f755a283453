"""A program as products with epilogues: reading it into a plan, and the rewrites on that plan."""

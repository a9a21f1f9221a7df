"""Which tokens a reply may go on with: grammars and thinking budgets, followed on the host."""

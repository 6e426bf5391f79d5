"""Who calls, and changes to who may: signing in, users, and the Unix accounts behind them."""

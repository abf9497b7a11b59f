"""The passes that every backend shares, and the scope that runs them once no transformation can follow."""

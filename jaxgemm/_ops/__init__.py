"""Operations: each with its meaning, its labelled axes, and its rules for derivatives and batching."""

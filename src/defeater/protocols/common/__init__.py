"""The steps that several kinds of study take: checks, arms, controls, doses and tables."""

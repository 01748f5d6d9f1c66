"""The phases of each kind of study, and the arms that each asks for."""

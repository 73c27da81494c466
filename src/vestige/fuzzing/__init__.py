"""`vestige fuzz`: draws scripts of cache operations, plays and checks them on a target, and shrinks what fails."""

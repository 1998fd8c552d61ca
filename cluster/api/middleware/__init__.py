"""HTTP as clients speak it, made into the one form that the routes know."""

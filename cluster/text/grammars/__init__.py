"""Writes the grammar that constrains a reply, and checks that it compiles."""

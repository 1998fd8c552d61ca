"""The grammar that a reply is held to: writing it, and checking that it compiles."""

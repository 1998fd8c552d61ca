"""XTML, the markup of Kimi K3's conversations: XML whose brackets are control tokens."""

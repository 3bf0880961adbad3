"""Conversations: their messages, the template that renders them, and the tokens that are predicted."""

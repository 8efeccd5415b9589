"""Decides what runs next. It owns every token and block, and never touches a tensor."""

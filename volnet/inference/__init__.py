"""Prediction over volumes of any size."""

"""Proofreading: a project of fragments and answers, its questions, and the labels that follow from it."""

"""Packages of the BioImage Model Zoo (bioimage.io), read and written."""

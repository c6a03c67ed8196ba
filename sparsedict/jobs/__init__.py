"""Jobs on files: encode, decode, merge, learn, denoise and inpaint."""

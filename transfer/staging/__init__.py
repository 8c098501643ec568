"""The staging memory through which every span enters or leaves a rank."""

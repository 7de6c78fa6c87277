"""From an image to labels in one job: a prediction that is segmented and not kept."""

def save(*a):
    return None

"""Attribution of clicks and value to impressions, and A/B test statistics."""

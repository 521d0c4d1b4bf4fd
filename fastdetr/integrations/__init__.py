"""`fastdetr.patch`: our fast paths inside other people's models."""

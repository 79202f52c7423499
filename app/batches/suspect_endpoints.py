"""`app.main` still includes this. Its routes have moved."""

from fastapi import APIRouter

router = APIRouter()

"""How requests, results and tables are read and written. The service imports only this part."""
